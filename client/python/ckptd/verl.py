"""The checkpoint engine "ckptd" for verl, which importing this registers.

actor_rollout_ref.rollout.checkpoint_engine.backend=ckptd
actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=ckptd.verl
+actor_rollout_ref.rollout.checkpoint_engine.engine_kwargs.ckptd.url=ckpt://HOST/RUN
"""

from ._adapters.verl import Engine

__all__ = ["Engine"]
