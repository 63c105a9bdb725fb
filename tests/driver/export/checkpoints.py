"""Tiny checkpoints with random weights, saved as transformers and sentence-transformers save real ones."""

import json

import av
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "</s>", "<s>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
PAD, END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMESTAMPS = range(len(SPECIAL))
IDS = {"vocab_size": 256 + len(SPECIAL), "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": START}
TEMPLATE = "<s>{% for m in messages %}{{ '[' + m.content + ']' if m.role == 'user' else m.content }}{% endfor %}"
DECODER = IDS | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.15,
}
ENCODER = IDS | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PAIRED = IDS | {"d_model": 32, "decoder_start_token_id": START, "init_std": 0.2}
PAIRED |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 1), ("ffn_dim", 32)]}
PAIRED |= {"encoder_attention_heads": 1, "decoder_attention_heads": 1}


def tokenizer(template="<s> $A", **settings):
    """One token for each byte, so that most of a random model's tokens are parts of UTF-8 characters."""
    names = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = [("<s>", START), ("</s>", END)]
    made.post_processor = processors.TemplateProcessing(template, f"{template} $B:1", special)
    made.add_special_tokens(SPECIAL)
    named = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **named, **settings)


def saved(folder, loader, config, *others):
    torch.manual_seed(0)
    model = loader.from_config(config).eval()
    for each in (model, *others):
        each.save_pretrained(folder)
    return model


def write_sound(path, channels, rate, codec, **options):
    """`channels` has the samples of one or two channels."""
    layout = "mono" if len(channels) == 1 else "stereo"
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        file.start_encoding()
        if len(channels[0]):
            frame = av.AudioFrame.from_ndarray(np.stack(channels).astype("float32"), "fltp", layout)
            frame.rate, frame.pts = rate, 0
            file.mux(stream.encode(frame) + stream.encode(None))
    return path


def language_model(folder, family="mistral", **settings):
    config = transformers.AutoConfig.for_model(family, **DECODER | settings)
    chat = tokenizer(chat_template=TEMPLATE)
    return saved(folder, transformers.AutoModelForCausalLM, config, chat)


def translator(folder, family="bart", **settings):
    config = transformers.AutoConfig.for_model(family, **PAIRED | settings)
    return saved(folder, transformers.AutoModelForSeq2SeqLM, config, tokenizer("$A </s>"))


def transcriber(folder, **settings):
    sizes = {"num_mel_bins": 16, "max_source_positions": 50, "max_target_positions": 12}
    config = transformers.WhisperConfig(**PAIRED, **sizes, begin_suppress_tokens=None)
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    model = saved(folder, transformers.AutoModelForSpeechSeq2Seq, config, tokenizer(), extractor)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START,
        eos_token_id=END,
        pad_token_id=PAD,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"transcribe": TRANSCRIBE, "translate": 20},
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=list(range(len(SPECIAL))),
        **settings,
    )
    model.generation_config.save_pretrained(folder)
    return model


def embedder(folder, pooling, dense=(), **settings):
    """Returns the encoder, and the weight of the dense layer that follows its pooling."""
    model = saved(folder, transformers.AutoModel, transformers.BertConfig(**ENCODER), tokenizer())
    weight = torch.randn(8, 32) / 6
    dense = dict(dense, in_features=32, out_features=8, bias=False, activation_function="torch.nn.modules.Tanh")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    files = {
        "modules.json": [
            {"name": kind, "path": p, "type": f"sentence_transformers.models.{kind}"} for kind, p in paths.items()
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}, "default_prompt_name": "query"} | settings,
        "1_Pooling/config.json": pooling | {"embedding_dimension": 32},
        "2_Dense/config.json": dense,
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    residual = {"residual.weight": weight.flip(0)} if dense.get("use_residual") else {}
    save_file({"linear.weight": weight} | residual, folder / "2_Dense/model.safetensors")
    return model, weight


def text_classifier(folder, loader=transformers.AutoModelForSequenceClassification, labels=None, **settings):
    labels = dict(enumerate(labels or ["yes", "no", "\x1b[2Jmaybe"]))
    config = transformers.BertConfig(**ENCODER, id2label=labels, initializer_range=0.2, **settings)
    typed = tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    return saved(folder, loader, config, typed)


def ctc_model(folder, family="wav2vec2", **settings):
    sizes = {"conv_dim": [8, 8], "conv_kernel": [40, 16], "conv_stride": [20, 16], "initializer_range": 0.3}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "vocab_size": 12}
    folder.mkdir(exist_ok=True)
    names = ["<pad>", "</s>", "<s>", "<unk>", *"|ABCDEFG"]
    (folder / "vocab.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
    letters, extractor = (
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    config = transformers.AutoConfig.for_model(family, **ENCODER | sizes | settings)
    return saved(folder, transformers.AutoModelForCTC, config, letters, extractor)


def detector(folder, family="detr"):
    """Its processor keeps a picture's proportions, as DETR's does."""
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    sizes = {key: value for key, value in PAIRED.items() if key.startswith(("d_", "encoder_", "decoder_"))}
    sizes |= {"num_queries": 4, "num_labels": 3, "init_std": 0.2}
    config = transformers.AutoConfig.for_model(family, backbone_config=backbone, **sizes)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 37, "longest_edge": 60})
    model = saved(folder, transformers.AutoModelForObjectDetection, config, processor)
    for name, shift in model.named_buffers():  # Without these shifts, the padding would stay zero by itself.
        shift += name.endswith("bias") * 0.5
    model.model.query_position_embeddings.weight.data *= 5
    model.save_pretrained(folder)
    return model


def image_classifier(folder):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=6)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return saved(folder, transformers.AutoModelForImageClassification, config, processor), processor
