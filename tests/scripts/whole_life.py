"""Loads a small Llama, and trains, evaluates, generates and saves: whole_life.py FRONT MODEL [FLAG...]

FRONT is trainer, accelerate or loop. With --resume, it goes on from the checkpoint that step 3 left in --out.
"""

import argparse
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("front", choices=["trainer", "accelerate", "loop"])
parser.add_argument("model")
parser.add_argument("--engine", default="ddp", help="ddp, or a ZeRO stage")
parser.add_argument("--accumulation", type=int, default=2)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=f"out{os.environ['MASTER_PORT']}")
parser.add_argument("--slip", help="under Trainer: save, sample, unwrapped, shift, eval or tokens")
for switch in ("--bf16", "--lora", "--resume"):
    parser.add_argument(switch, action="store_true")
args = parser.parse_args()
STEPS, SAVED_AT, BATCH, RATE = 6, 3, 2, 2e-3
has_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
if has_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu else "gloo")
config = None
if args.engine != "ddp":
    import deepspeed

    deepspeed.init_distributed()
    zero = {"stage": int(args.engine), "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": args.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": zero | {"stage3_gather_16bit_weights_on_model_save": True},
    }


def load_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, attention_dropout=args.dropout)
    transformers.set_seed(args.seed)
    if not args.lora:
        return model.train()
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()


def samples(count, seed):
    chance = random.Random(seed)
    starts = [chance.randrange(3, 100) for _ in range(count)]
    return [torch.arange(start, start + chance.randrange(4, 24)) for start in starts]


def collate(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    if args.slip == "shift":
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def on_device(batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def generate(model):
    """Each rank writes another number of tokens, which synced_gpus allows."""
    prompt = torch.tensor([[5, 6, 7]], device=device)
    model.eval()
    model.generate(input_ids=prompt, max_new_tokens=2 + dist.get_rank(), synced_gpus=args.engine == "3")
    model.train()


def evaluate(wrapped, model):
    wrapped.eval()
    with torch.no_grad():
        dist.all_reduce(wrapped(**on_device(collate(held_out))).loss)
    generate(model)
    wrapped.train()


def new_optimizer(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=RATE)


def batches(loader):
    """This gives each micro-batch that is still to be trained on, with the step that it ends, if any."""
    for number, batch in enumerate(loader, 1):
        if not args.resume or number > SAVED_AT * args.accumulation:
            yield on_device(batch), None if number % args.accumulation else number // args.accumulation


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if args.slip == "eval":
            model.eval()
        if args.slip == "tokens" and not return_outputs:
            return model(**inputs).loss
        model = self.model if args.slip == "unwrapped" else model
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


class Generating(transformers.TrainerCallback):
    def on_evaluate(self, *_, model, **__):
        if args.slip != "sample" or dist.get_rank() == 0:
            generate(model)


def through_trainer():
    arguments = transformers.TrainingArguments(
        str(args.out),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=args.accumulation,
        learning_rate=RATE,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=SAVED_AT,
        bf16=args.bf16,
        seed=args.seed,
        deepspeed=config,
        use_cpu=not (has_gpu or config),
        remove_unused_columns=False,
        prediction_loss_only=True,
        disable_tqdm=True,
    )
    model = load_model()
    trainer = Trainer(model, arguments, collate, rows, held_out, callbacks=[Generating()])
    trainer.train(resume_from_checkpoint=str(args.out / f"checkpoint-{SAVED_AT}") if args.resume else None)
    if args.slip != "save":
        trainer.save_model(str(args.out / "final"))
    elif dist.get_rank() == 0:
        model.save_pretrained(args.out / "final")


def through_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(
        cpu=not (has_gpu or config),
        mixed_precision="bf16" if args.bf16 else "no",
        gradient_accumulation_steps=args.accumulation,
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config) if config else None,
    )
    model = load_model()
    loader = DataLoader(rows, BATCH, collate_fn=collate)
    wrapped, optimizer, loader = accelerator.prepare(model, new_optimizer(model), loader)
    if args.resume:
        accelerator.load_state(str(args.out / "state"))
    for batch, step in batches(loader):
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if step in (2, 4):
            evaluate(wrapped, model)
        if step == SAVED_AT:
            accelerator.save_state(str(args.out / "state"))
    state = accelerator.get_state_dict(wrapped)
    if accelerator.is_main_process:
        model.save_pretrained(args.out / "final", state_dict=state)


def by_deepspeed(model, loader):
    engine, *_ = deepspeed.initialize(model=model, optimizer=new_optimizer(model), config=config)
    if args.resume:
        engine.load_checkpoint(args.out)
    for batch, step in batches(loader):
        engine.backward(engine(**batch).loss)
        engine.step()
        if step in (2, 4):
            evaluate(engine, model)
        if step == SAVED_AT:
            engine.save_checkpoint(args.out)
    engine.save_16bit_model(args.out)


def by_ddp(model, loader):
    optimizer = new_optimizer(model.to(device))
    if args.resume:
        state = torch.load(args.out / "state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    wrapped = nn.parallel.DistributedDataParallel(model)
    for batch, step in batches(loader):
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            loss = wrapped(**batch).loss
        (loss / args.accumulation).backward()
        if step:
            optimizer.step()
            optimizer.zero_grad()
        if step in (2, 4):
            evaluate(wrapped, model)
        if step == SAVED_AT and dist.get_rank() == 0:
            args.out.mkdir(exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, args.out / "state.pt")
    if dist.get_rank() == 0:
        model.save_pretrained(args.out / "final")


rows = samples(STEPS * args.accumulation * BATCH * dist.get_world_size(), args.seed)
held_out = samples(4, args.seed + 1)
if args.front == "trainer":
    through_trainer()
elif args.front == "accelerate":
    through_accelerate()
else:
    loader = DataLoader(rows, BATCH, sampler=DistributedSampler(rows), collate_fn=collate)
    (by_deepspeed if config else by_ddp)(load_model(), loader)
dist.barrier()
dist.destroy_process_group()
