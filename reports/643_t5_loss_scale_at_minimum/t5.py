"""Fine-tunes a T5, and notes each step's loss and the largest value of its forward pass.

torchrun --nproc-per-node 1 t5.py --model NAME --config ds.json [--table steps.csv]
torchrun --nproc-per-node 1 t5.py --model NAME --plain-fp16 [--table steps.csv]
"""

import argparse
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True, help="a name on huggingface.co, or a folder")
way = parser.add_mutually_exclusive_group(required=True)
way.add_argument("--config", help="DeepSpeed's, to train with")
way.add_argument("--plain-fp16", action="store_true", help="only forward passes, with no engine")
parser.add_argument("--tokens", type=int, default=512, help="that the encoder reads")
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--table", help="a CSV file to write, with a row for each step")
args = parser.parse_args()

model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model, dtype=torch.float32).train()
text = " ".join(" ".join(topics.values()).split())  # Python's language reference, which comes with Python
ids = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"]
# The encoder reads a passage, and the decoder writes the 32 tokens that follow.
passages = torch.tensor(ids).unfold(0, args.tokens + 32, args.tokens)
passages = passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]

if args.config:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=args.config)
else:
    engine = model.to("cuda" if torch.cuda.is_available() else "cpu", torch.float16)


def multiply_as_a_gpu_does(module, inputs):
    """Sums in fp32 and rounds the result. A CPU's own kernels for 16 bits can be ten times slower."""
    return torch.nn.functional.linear(inputs.float(), module.weight.float()).to(inputs.dtype)


def note_peak(name, module, inputs, output):
    # A NaN only follows from an earlier infinity, so it is not counted.
    peaks[name] = output.detach().abs().max().nan_to_num(nan=0, posinf=torch.inf)


peaks = {}
for name, module in model.named_modules():
    if isinstance(module, torch.nn.Linear):
        module.register_forward_hook(partial(note_peak, name))
        if engine.device.type == "cpu" and module.bias is None:
            module.forward = partial(multiply_as_a_gpu_does, module)

rows = ["step,loss,largest,module"]
for step in range(1, args.steps + 1):
    torch.manual_seed(step)  # Each run then has the same dropout.
    chosen = torch.arange((step - 1) * args.batch, step * args.batch) % len(passages)
    batch = passages[chosen].to(engine.device)
    with torch.set_grad_enabled(bool(args.config)):
        inputs = batch[:, : args.tokens]
        labels = batch[:, args.tokens :].contiguous()
        loss = engine(input_ids=inputs, labels=labels, use_cache=False).loss
    name = max(peaks, key=peaks.get)
    rows.append(f"{step},{loss.item()},{peaks[name].item()},{name}")
    if args.table:
        Path(args.table).write_text("\n".join(rows))
    if args.config:
        engine.backward(loss)
        engine.step()
