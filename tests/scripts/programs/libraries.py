"""One small language model, trained through transformers' Trainer, Accelerate or Lightning."""

import argparse
import hashlib
import tempfile

import torch
import transformers
from torch.utils.data import DataLoader

BATCH, VOCABULARY = 3, 64


def build(kind):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    if kind == "moe":
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_local_experts=4))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    if kind == "lora":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))
    return model


def documents(steps):
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(4, 40, (steps * BATCH,), generator=generator).tolist()
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def packed(rows):
    ids, positions = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


def with_trainer(model, rows, collate, device, folder):
    every = {"eval_strategy": "steps", "eval_steps": 20, "save_steps": 20, "logging_steps": 10}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        use_cpu=device == "cpu",
        remove_unused_columns=False,
        train_sampling_strategy="sequential",
        disable_tqdm=True,
        **every,
    )
    transformers.Trainer(model, arguments, collate, rows, rows[:6]).train()


def with_accelerate(model, rows, collate, device, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=device == "cpu")
    loader = DataLoader(rows, BATCH, collate_fn=collate, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model, rows, collate, device, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return self.model(**batch).loss

        def validation_step(self, batch, _):
            self.log("loss", self.model(**batch).loss, batch_size=BATCH)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=1, val_check_interval=20, default_root_dir=folder, **quiet
    )
    trainer.fit(Module(), *(DataLoader(each, BATCH, collate_fn=collate) for each in (rows, rows[:6])))


def train(library, kind, batching, batches, device="cpu"):
    model = build(kind)
    with tempfile.TemporaryDirectory() as folder:
        globals()[f"with_{library}"](model, documents(batches), globals()[batching], device, folder)
    return hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())).hexdigest()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("library", "kind", "batching"):
        parser.add_argument(name)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    print("digest", train(**vars(parser.parse_args())))
