"""Pictures that the tests draw, tiny checkpoints with vision towers, and transformers' answers about them."""

import base64
import io
import json
import shutil

import numpy as np
import tiny
import torch
import transformers
from duoscore.protocol.checkpoints.folder import locate
from duoscore.worker.loading.tower import processor_class
from duoscore.worker.vision.families import FAMILIES
from PIL import Image, ImageDraw

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Three of SmolLM2's control tokens stand before an image, for each of its tokens, and after it.
START, TOKEN, END = "<repo_name>", "<reponame>", "<file_sep>"
TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2, patch_size=8)
CONFIGS = {
    "qwen3_5": dict(
        text_config=tiny.QWEN3_5 | dict(rope_parameters=dict(rope_theta=100.0, mrope_section=[4, 2, 2])),
        vision_config=tiny.VISION | dict(patch_size=8), vision_start_token_id=3, image_token_id=4,
        vision_end_token_id=5, tie_word_embeddings=True,
    ),
    "gemma4": dict(
        text_config=tiny.GEMMA4 | dict(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
        vision_config=TOWER | dict(num_key_value_heads=2, head_dim=16, position_embedding_size=256, standardize=True),
        boi_token_id=3, image_token_id=4, eoi_token_id=5,
    ),
    "idefics3": dict(
        text_config=tiny.BASE | dict(model_type="llama", vocab_size=49280), vision_config=TOWER | dict(image_size=32),
        scale_factor=2, image_token_id=49190, pad_token_id=2,
    ),
}  # fmt: skip
PROCESSORS = {
    "qwen3_5": dict(patch_size=8, size=dict(shortest_edge=1024, longest_edge=2**17)),
    "gemma4": dict(patch_size=8, max_soft_tokens=70),
    "idefics3": dict(size=dict(longest_edge=96), max_image_size=dict(longest_edge=32)),
}


@torch.no_grad()
def make(family, folder):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if family == "gemma4":
        model.model.vision_tower.std_bias.zero_()
        model.model.vision_tower.std_scale.fill_(1)
    tiny.save(model, folder)
    processor_class(FAMILIES[family])(**PROCESSORS[family]).save_pretrained(folder)
    if family == "idefics3":
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
            shutil.copy(locate(SMOL_VLM, weights=False) / file, folder)
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return str(folder)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def drawing(shape, colour):
    picture = Image.new("RGB", (320, 320), "white")
    getattr(ImageDraw.Draw(picture), {"circle": "ellipse", "square": "rectangle"}[shape])((60, 60, 260, 260), colour)
    return picture


def file_of(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def encoded(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else file_of(picture)).decode()


def url(picture):
    return f"data:image/png;base64,{encoded(picture)}"


def part(picture):
    return {"type": "image_url", "image_url": {"url": url(picture)}}


def asset(picture):
    return {"type": "image", "format": "png", "data_base64": encoded(picture)}


class Oracle:
    """Runs each whole prompt alone through transformers' multimodal model, in fp32."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, use_kernels=False
        )
        self.family = self.model.config.model_type
        if self.family == "idefics3":
            self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        else:
            # The whole processors of these two also take videos, and need torchvision.
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            self.processor = processor_class(FAMILIES[self.family]).from_pretrained(folder)

    def inputs(self, text, pictures, **options):
        """`text` has each picture as a chat template writes one."""
        if self.family == "idefics3":
            return self.processor(text=text, images=pictures or None, add_special_tokens=False, return_tensors="pt")
        inputs = dict(self.processor(pictures, return_tensors="pt", **options)) if pictures else {}
        if self.family == "gemma4":
            expanded = [START + TOKEN * int(count) + END for count in inputs.pop("num_soft_tokens_per_image", ())]
        else:
            expanded = [TOKEN * (int(grid.prod()) // 4) for grid in inputs.get("image_grid_thw", ())]
        text = "".join(a + b for a, b in zip(text.split(TOKEN), [*expanded, ""], strict=True))
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == 4).int()}

    def masked(self, inputs, attention, state_tokens):
        """Qwen3.5's `inputs` under one of `d3`'s attention modes."""
        if attention == "causal":
            return inputs
        mask = torch.zeros(1, 1, *inputs["input_ids"].shape[1:] * 2)
        if attention == "prefix_bidir":
            mask[..., :state_tokens, state_tokens:] = -torch.inf
        positions, _ = self.model.model.get_rope_index(**inputs)
        masks = {"full_attention": mask, "linear_attention": None}
        return inputs | {"attention_mask": masks, "position_ids": positions}

    @torch.no_grad()
    def hidden(self, inputs):
        return self.model.model(**inputs, use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def logits(self, inputs):
        return self.model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1]

    def shares(self, prompts, pictures):
        """What `harness.shares` should give for the prompts that `explain` shows. `pictures` may be by question."""
        expected = {}
        for name, prompt in prompts.items():
            inputs = self.inputs(prompt["text"], pictures[name] if isinstance(pictures, dict) else pictures)
            assert inputs["input_ids"].shape[1] == prompt["tokens"]
            logits = self.logits(inputs)[prompt["label_ids"]]
            expected |= zip(((name, each) for each in prompt["options"]), logits.softmax(0).tolist(), strict=True)
        return expected

    def continuation(self, text, pictures, tokens):
        """The prompt's ids, and how far the logit of each of the `tokens` that follow lies under the best one's."""
        inputs = self.inputs(text, pictures)
        prompt = inputs["input_ids"][0].tolist()
        forced = dict(prefix_allowed_tokens_fn=lambda _, ids: [tokens[len(ids) - len(prompt)]], do_sample=False)
        steps = self.model.generate(
            **inputs, **forced, max_new_tokens=len(tokens), output_logits=True, return_dict_in_generate=True
        )
        return prompt, [float(row.max() - row[0, token]) for row, token in zip(steps.logits, tokens, strict=True)]
