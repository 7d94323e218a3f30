"""Prompt tuning under ZeRO-3. It saves as Trainer does: all ranks gather, and the first writes."""

import argparse

import deepspeed
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser()
parser.add_argument("--save-everywhere", action="store_true")
options = parser.parse_args()
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 100_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


def save(engine, folder):
    weights = engine._zero3_consolidated_16bit_state_dict()
    is_first = engine.global_rank == 0
    if is_first or options.save_everywhere:
        engine.module.save_pretrained(folder, state_dict=weights, is_main_process=is_first)
    torch.distributed.barrier()


torch.manual_seed(0)
sizes = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    use_cache=False,
)
prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
model = get_peft_model(AutoModelForCausalLM.from_config(sizes), prompt)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

torch.manual_seed(1 + engine.global_rank)
losses = []
for step in range(1, 7):
    tokens = torch.randint(0, 32, (2, 16))
    loss = engine(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    losses.append(round(loss.item(), 4))
    engine.backward(loss)
    engine.step()
    if step % 3 == 0:
        save(engine, f"checkpoint-{step}")
if engine.global_rank == 0:
    print(f"RESULT losses {losses}")
