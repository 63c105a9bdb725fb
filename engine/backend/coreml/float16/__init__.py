"""Makes a delegate fit float16: measuring it, scaling what is too large, and keeping the fewest ops in float32."""
