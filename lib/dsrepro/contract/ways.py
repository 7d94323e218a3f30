"""How a run may drive backward, and what it may resume from."""

# Each with the text by which a release's engine.py shows that it has it.
BACKWARD = {
    "engine": "def backward(",
    "loss": "def scale(",
    "divided": "scale_wrt_gas",
    "twice": "retain_graph",
    "boundary": "def set_gradient_accumulation_boundary(",
    "no_sync": "def no_sync(",
    "coalesced": "def coalesce_grad_reduction(",
}
RESUME_FROM = {
    "checkpoint": "def load_checkpoint(",
    "fp32 export": "zero_to_fp32",
    "16-bit export": "def save_16bit_model(",
    "fewer ranks": "load_universal_checkpoint",
}
