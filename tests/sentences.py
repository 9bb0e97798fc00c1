"""Tiny random checkpoints that sentence-transformers saves, and is then the oracle for."""

import json

import tiny
from duoscore.protocol.checkpoints.folder import locate
from sentence_transformers.base.modules import Transformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

BERT_TOKENIZER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMALL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
DECODER = SMALL | dict(vocab_size=49152, num_key_value_heads=1, head_dim=16, pad_token_id=2)
SPECIAL = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)
CONFIGS = {"bert": SMALL, "modernbert": SMALL | SPECIAL, "qwen3": DECODER, "llama": DECODER}


def transformer(folder, model_type, auto=AutoModel, template=None, config=None, **options):
    """The library's first module, around a new model. A decoder has SmolLM2's tokenizer, with this chat template."""
    made = AutoConfig.for_model(model_type, **CONFIGS[model_type] | (config or {}))
    tiny.randomise(auto.from_config(made)).save_pretrained(folder / "base")
    name = BERT_TOKENIZER if "bert" in model_type else tiny.SMOL
    tokenizer = AutoTokenizer.from_pretrained(locate(name, weights=False))
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder / "base")
    return Transformer(str(folder / "base"), **options)


def saved(model, folder):
    """Its folder, and the model as the library loads it from there."""
    model.save(str(folder / "saved"), create_model_card=False)
    return str(folder / "saved"), type(model)(str(folder / "saved"), device="cpu")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
