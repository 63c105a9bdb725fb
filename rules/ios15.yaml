# yaml-language-server: $schema=../schema/rules.schema.json
format: 3
target: iOS15
include: [coreml/*.yaml, passes/*.yaml, device/*.yaml, ane/*.yaml]
