"""GRPO with no KL term, with a separate copy of the model that samples the completions."""

import argparse
import os

import deepspeed
import torch
from accelerate import PartialState
from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments, set_seed

PROMPT = 4
COMPLETION = 8
GENERATIONS = 4
ITERATIONS = 2
EPSILON = 0.2
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "use_cache": False,
}
ZERO = {
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def token_log_probabilities(model, tokens):
    logits = model(input_ids=tokens).logits[:, PROMPT - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None]).squeeze(-1)


class GroupTrainer(Trainer):
    def __init__(self, sampler, scoring_mode, **kwargs):
        super().__init__(**kwargs)
        self.sampler = sampler
        self.rollout = None
        self.scoring_mode = scoring_mode
        self.model_accepts_loss_kwargs = False

    @torch.no_grad()
    def complete(self, prompts):
        with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
            self.sampler.load_state_dict(self.model.state_dict())
        tokens = prompts.repeat_interleave(GENERATIONS, dim=0)
        for _ in range(COMPLETION):
            probabilities = self.sampler(input_ids=tokens).logits[:, -1].softmax(-1)
            tokens = torch.cat([tokens, probabilities.multinomial(1)], dim=1)
        return tokens

    def _prepare_inputs(self, inputs):
        # Each batch of completions is trained on more than once.
        if self.state.global_step % ITERATIONS == 0:
            self.rollout = self.generate_and_score(inputs["input_ids"])
        return self.rollout

    def generate_and_score(self, prompts):
        tokens = self.complete(prompts)
        with self.scoring_mode():
            old = token_log_probabilities(self.model, tokens)

        # A completion is rewarded for its share of even tokens.
        rewards = (tokens[:, PROMPT:] % 2 == 0).float().mean(1).view(-1, GENERATIONS)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return {"input_ids": tokens, "old": old, "advantages": advantages.view(-1, 1)}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ratio = torch.exp(token_log_probabilities(model, inputs["input_ids"]) - inputs["old"])
        clipped = ratio.clamp(1 - EPSILON, 1 + EPSILON)
        return -torch.min(ratio * inputs["advantages"], clipped * inputs["advantages"]).mean()


def make_prompts():
    generator = torch.Generator().manual_seed(1)
    return [{"input_ids": row} for row in torch.randint(0, 32, (32, PROMPT), generator=generator)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scoring", choices=["inference_mode", "no_grad"], default="inference_mode")
    options = parser.parse_args()

    sampler = AutoModelForCausalLM.from_config(Qwen2Config(**SIZES)).eval()

    # Naming the backend makes accelerate count the ranks on a CPU too.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    arguments = TrainingArguments(
        output_dir="output",
        deepspeed=ZERO,
        accelerator_config={"use_configured_state": True},
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        max_steps=6,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    set_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen2Config(**SIZES))
    scoring_mode = getattr(torch, options.scoring)
    trainer = GroupTrainer(sampler, scoring_mode, model=model, args=arguments, train_dataset=make_prompts())

    # Each rank samples with its own random numbers.
    set_seed(arguments.process_index)
    trainer.train()
    norms = [round(entry["grad_norm"], 4) for entry in trainer.state.log_history if "grad_norm" in entry]
    if trainer.is_world_process_zero():
        print(f"RESULT gradient norms {norms}")


if __name__ == "__main__":
    main()
