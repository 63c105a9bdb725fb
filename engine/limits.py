"""Resource limits for rule files and reports. Each is far above real use, and the docs list them."""

FILE_BYTES = 1_000_000
FILES = 500
INCLUDE_DEPTH = 20
YAML_VALUES = 100_000
EXPANDED_TEXT = 5_000_000
YAML_DEPTH = 30
EXPRESSION_CHARACTERS = 4_000
EXPRESSION_DEPTH = 50
LET_NAMES = 50
DEFINITION_DEPTH = 5
PATTERN_PARTS = 16
EVALUATION_STEPS = 500_000
INTEGER_BITS = 256
EXAMPLE_ELEMENTS = 20_000_000
TABLE_ELEMENTS = 4096 * 4096
REPORT_BYTES = 200_000_000
# The ops that one `replace` may add to the graph.
REPLACEMENT_OPS = 10_000
# Rules that are applied more often than this, in all and for each node of the graph, do not settle.
REPLACEMENTS = 2_000
REPLACEMENTS_A_NODE = 200
