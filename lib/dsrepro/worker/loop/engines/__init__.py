"""One adapter for each way of training. Each implements `loop/engine.py`, and has `build(training)`.

Open `reference.py` first, since every other engine is judged against it, and then `deepspeed.py`.
An indented engine is a subclass of the one above it.

    reference.py              Plain PyTorch in one process, doing what the config says.
        ddp.py                DistributedDataParallel.
        fsdp.py               FSDP2.
    deepspeed.py              `deepspeed.initialize`, `backward` and `step`.
        pipeline.py           The pipeline engine.
        tensor_parallel.py    AutoTP.
        sequence_parallel.py  Ulysses.
        accelerate.py         accelerate over DeepSpeed.
        trainer_deepspeed.py  Trainer over DeepSpeed.
    trainer.py                Trainer with no DeepSpeed.

Two files are shared: `optimizers.py` makes parameter groups, optimizers and schedulers, and
`stepped_trainer.py` makes Trainer take one step at a time. `contract/job.py` says which engine a job gets.
"""
