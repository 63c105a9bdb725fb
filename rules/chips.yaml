# yaml-language-server: $schema=../schema/chips.schema.json
# Apple's chips with a Neural Engine. This is not a rule file. It lists the names that `chip` and `--chip` accept.

# The most bytes of weights that one Core ML model is reported to run with on the Neural Engine, by the first letter of
# the chip: A for an iPhone, and M for a Mac. On an iPhone, 1.4 GB compiled and 1.8 GB did not. A Mac is said to take
# about 2 GB, but one ran none of a model of 1.94 GB on the Neural Engine, and gave no error.
model_size:
  limits: {A: 1000000000, M: 1900000000}
  sources:
    - https://github.com/Anemll/Anemll/blob/main/docs/convert.md
    - https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/QWEN35_LESSONS.md
    - https://github.com/john-rocky/CoreML-LLM/blob/72178c6ada289b8e151a61d08e7bbc7e53025e05/docs/DECODE_STATE_LAYOUTS.md

# The chips are in order of release, which defines ranges such as "<M4". Each chip lists the products that use it. A
# product whose name includes its chip, such as "MacBook Air (M2)", needs no entry.
chips:
  A12: [iPhone XS, iPhone XS Max, iPhone XR, iPad 8, iPad Air 3, iPad mini 5]
  A13: [iPhone 11, iPhone 11 Pro, iPhone 11 Pro Max, iPhone SE 2, iPad 9]
  A14: [iPhone 12, iPhone 12 mini, iPhone 12 Pro, iPhone 12 Pro Max, iPad 10, iPad Air 4]
  M1: [iPad Air 5]
  A15: [iPhone 13, iPhone 13 mini, iPhone 13 Pro, iPhone 13 Pro Max, iPhone 14, iPhone 14 Plus, iPhone SE 3,
        iPad mini 6]
  M2: []
  A16: [iPhone 14 Pro, iPhone 14 Pro Max, iPhone 15, iPhone 15 Plus]
  A17: [iPhone 15 Pro, iPhone 15 Pro Max, iPad mini 7]
  M3: []
  M4: []
  A18: [iPhone 16, iPhone 16e, iPhone 16 Plus, iPhone 16 Pro, iPhone 16 Pro Max]
  A19: [iPhone 17, iPhone 17 Pro, iPhone 17 Pro Max, iPhone Air]
  M5: []
  M6: []

# The fixed-point register in which a conv, a linear or a matmul sums its products, starting from the bias. Halves round
# away from zero, in the products and in the final float16. These rules were drawn from 1x1 convs on the chips listed.
# Older chips may differ: another source describes the M1 with a wider sum.
accumulator:
  # A running sum that reaches this becomes infinite, and stays so.
  limit: 32768
  # The bias and each product are rounded to 2^-16.
  fraction_bits: 16
  # A product is dropped if its factors' exponents add to less than this. A subnormal's exponent counts as -14.
  smallest_exponent: -16
  measured_on: [M4, M6]
  source: https://github.com/751K/Apple-Neural-Engine-Microarchitecture-Study-M6/blob/60d79c2bffbcbf7f2a8cde0938d20e4dfb1e675e/notes/numerics.md
