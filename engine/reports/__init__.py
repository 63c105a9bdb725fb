"""What users read about a lowering: explanations, the Neural Engine prediction and the HTML page."""
