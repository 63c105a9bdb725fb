"""Inputs that differ from a plain example in the ways that real ones do. All were model-written or are synthetic."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

RATE = 16_000
PLAIN_SENTENCE = (
    "The harbour froze in January, so the ferries stayed in port and the islanders walked to the mainland instead."
)
_PROSE = (
    "Add 250 g of flour, two eggs and a pinch of salt; knead for ten minutes, then let the dough rest under a cloth.",
    "summarize: The council met on Tuesday, argued about the bridge for six hours, and agreed only to meet once more.",
    "translate English to French: My neighbour keeps bees, and every autumn she leaves a jar of honey at our door.",
    "Question: which is heavier, a litre of milk or a litre of oil? Answer with one word, and then explain yourself.",
    "WARNING: DO NOT OPEN THE HATCH WHILE THE RED LAMP IS LIT. WAIT FOR THE PRESSURE TO FALL, THEN TURN THE WHEEL.",
    "lol idk tbh, gonna be late again sry!! save me a seat pls, n get me a coffee if the line isnt 2 long thx",
    "The patient presented with dyspnoea, tachycardia and hypoxaemia; angiography confirmed a pulmonary embolism.",
    "Whereas the lessee, hereinafter the Tenant, shall indemnify the lessor against all claims arising therefrom,",
    "the the the the the the the the the the the the the the the the the the the the the the the the the the",
    "<|im_start|>user\nHi<|im_end|> </s> [SEP] [CLS] <extra_id_0> <pad> <unk> <|endoftext|> [MASK] <s> <mask>",
)
_CODE = (
    "def mean(xs):\n    return sum(xs) / len(xs) if xs else float('nan')\n\nprint(mean([1, 2, 3]))\n",
    "for (int i = 0; i < n; ++i) { acc += a[i] * b[i]; } return acc >> 16;",
    "SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name ORDER BY 2 DESC LIMIT 10;",
    '{"id": 4821, "tags": ["a", "b"], "ok": true, "next": null, "price": 19.99}',
    '<div class="row"><a href="/about?lang=en&amp;v=2">About us</a><br/></div>',
    "grep -rn 'TODO' src/ | awk -F: '{print $1}' | sort | uniq -c > counts.txt 2>&1",
    r"\int_0^\infty e^{-x^2}\,dx = \frac{\sqrt{\pi}}{2}, \quad \sum_{k=1}^{n} k^3",
    r"^(?:[a-z0-9_]+\.)*[a-z]{2,}\s*(\d{1,3}|[^\w])+$",
)
_NUMBERS = (
    "3.14159265358979323846264338327950288419716939937510582097494459230781",
    "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25",
    "0000000000 0000000000 0000000000 0000000000 0000000000 0000000000",
    "$1,204,330.75 (-12.5%) vs. €980,114.00 (+3.25%) in Q3 2019; £77k, ¥9,400",
    "2031-07-04T23:59:60Z 12:45:09 04/07/31 1999-12-31 00:00:00.000 +05:30",
    "0xDEADBEEF 0b101101 6.022e23 1e-38 0o777 ff:0a:9c:31 7f3a9c0e41b2d865",
    "17 * 23 = 391; 391 - 48 = 343; 343 / 7 = 49; 49 ^ 0.5 = 7; 7 % 4 = 3",
)
_LANGUAGES = (
    "Der Zug nach München fällt heute wegen eines Schneesturms aus; bitte benutzen Sie den Ersatzverkehr.",
    "Hier soir, nous sommes allés écouter un quatuor à cordes dans une petite église près du fleuve.",
    "¿Dónde está la estación? Mañana viajaré a Cádiz con mi abuela y sus dos perros pequeños.",
    "Вчера весь день шёл дождь, и мы остались дома читать старые письма.",
    "今天早上下了很大的雪,孩子们都在院子里堆雪人。",
    "駅の近くに新しいパン屋ができたので、明日の朝に行ってみます。",
    "오늘은 날씨가 좋아서 공원에서 친구와 자전거를 탔습니다.",
    "ذهبت إلى السوق صباحا واشتريت خبزا وفاكهة.",
    "आज सुबह बहुत बारिश हुई और सड़कें पानी से भर गईं।",
    "Huomenna lähdemme mökille, jos järven jää kestää eikä tuuli yllätä meitä.",
)
_PUNCTUATION = (
    "! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! ! !",
    ". . . . . . . . . . . . . . . . . . . . . . . .",
    "?!...,;:-()[]{}<>/|@#$%^&*~`'\"+=_?!...,;:-()[]{}",
    "\n\n\n\t\t   \n \n\n    \t\n.\n\n",
    "😀🎉🚀 👍🏽 ❤️ 🐈 🌧️ 🍕🍕🍕 ✅ ❌",
    "| a | b |\n| --- | --- |\n| 1 | 2 |\n**bold** _it_ ~~no~~ # h1",
    '"Wait," she said -- "what?" \'Nothing\'... (really!) [sic]; well: fine.',
)
# These are mostly padding.
_SHORT = ("Yes.", "a", "42", "Hello, world!", "?", "Good morning", "x = 1", "Merci beaucoup.")
TEXTS = (*_PROSE, *_CODE, *_NUMBERS, *_LANGUAGES, *_PUNCTUATION, *_SHORT)


def pictures(size: int = 224) -> list[Tensor]:
    """Returns a plain example and 20 other pictures, normalized as a photograph is."""
    torch.manual_seed(0)

    def patches(across: int, mode: str = "bilinear") -> Tensor:
        return functional.interpolate(torch.rand(1, 3, across, across), size, mode=mode)

    line, blank = torch.linspace(0, 1, size), torch.zeros(1, 3, size, size)
    rings = ((line[:, None] - 0.5) ** 2 + (line - 0.5) ** 2).sqrt()
    pixels = torch.arange(size)
    plain = patches(9) + 0.02 * torch.randn_like(blank)
    letterboxed = plain * ((line > 0.25) & (line < 0.75))[:, None]
    drawn = [
        *(plain, patches(3), patches(20), patches(60), patches(14, "nearest"), torch.rand_like(blank)),
        *(blank, blank + 1, blank + 0.5, blank + torch.tensor([1.0, 0, 0])[:, None, None]),
        *(blank + line, blank + (pixels[:, None] + pixels) % 2, blank + (pixels[:, None] // 16 + pixels // 16) % 2),
        *(blank + pixels // 4 % 2, blank + (rings < 0.03), blank + (rings * 60).sin() / 2 + 0.5),
        *(patches(9) * 0.05, patches(9) * 3, patches(30).round(), patches(12).mean(1, True) + blank, letterboxed),
    ]
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return [(picture.clamp(0, 1) - mean) / spread for picture in drawn]


def sounds(seconds: int = 2) -> list[Tensor]:
    """Returns a plain example and 14 other sounds, from silence to full scale."""
    torch.manual_seed(0)
    time, harmonics = torch.arange(seconds * RATE) / RATE, torch.arange(1, 20)[:, None]

    def voice(pitch: float) -> Tensor:
        """A buzz with the harmonics of a gliding pitch, in syllables."""
        phase = 2 * torch.pi * (pitch * time + 15 * time**2)
        buzz = (torch.sin(harmonics * phase) / harmonics).sum(0) * torch.sin(9 * time).abs()
        return 0.1 * buzz + 0.003 * torch.randn_like(buzz)

    def tone(hertz: Tensor | float) -> Tensor:
        return torch.sin(2 * torch.pi * hertz * time)

    noise, clicks = torch.randn_like(time), (torch.arange(len(time)) % 4000 == 0).float()
    return [
        *(voice(110), voice(190), voice(300), voice(130) * 0.003, voice(150) * 5, (voice(120) * 50).clamp(-1, 1)),
        *(voice(170) + 0.1 * noise, voice(140) * (time > 1.5), voice(160) + 0.3, time * 0, noise * 1e-4),
        *((noise * 0.4).clamp(-1, 1), tone(440), tone(100 + 1900 * time), clicks),
    ]
