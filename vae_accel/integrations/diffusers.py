"""`accelerate`, and its handle."""

import logging
from typing import Any

from torch import nn

from vae_accel.backends.protocol import Timing
from vae_accel.errors import BackendError, InputError
from vae_accel.integrations.images import ForwardPatch
from vae_accel.integrations.method_patch import InstanceMethod, MethodPatch, find_patch
from vae_accel.integrations.videos import DecodePatch
from vae_accel.models.cloning import unwrap_compiled
from vae_accel.models.diffusers import IMAGE_FAMILIES, family_of, why_unsupported
from vae_accel.runtime.fallback_policy import WarningLog
from vae_accel.runtime.report import Report, original_report

logger = logging.getLogger(__name__)

_VAE_REPLACED_REASON = "pipe.vae was replaced; call accelerate again"


def accelerate(pipe_or_vae: Any, **options: Any) -> "Handle":
    """Speed up `vae.decode` in place. A VAE that cannot be sped up keeps working, with a warning.

    Args:
        pipe_or_vae: A diffusers pipeline, or its VAE.
        options: Those of `make_batched_decode_fn`, without `output` and `output_size`. An
            `example` is of latents as `vae.decode` takes them.
    """
    vae = pipe_or_vae if isinstance(pipe_or_vae, nn.Module) else getattr(pipe_or_vae, "vae", None)
    if not isinstance(vae, nn.Module):
        raise InputError(
            f"expected a pipeline with a VAE, or a VAE, got {type(pipe_or_vae).__name__}"
        )
    if changed := options.keys() & {"output", "output_size"}:
        raise InputError(
            f"accelerate takes no {min(changed)} option: pipelines expect the VAE's own frames"
        )
    vae = unwrap_compiled(vae)
    if (reason := why_unsupported(vae)) is None:
        patch_type = ForwardPatch if family_of(vae) in IMAGE_FAMILIES else DecodePatch
        patch = patch_type(vae, options)
        if previous_patch := find_patch(vae):
            previous_patch.remove()
        if patch.can_install:
            patch.install()
            is_pipeline = not isinstance(pipe_or_vae, nn.Module)
            return Handle(patch, PipelineHook.attach(pipe_or_vae) if is_pipeline else None)
        reason = f"something else has replaced the {patch.method} method"
    logger.warning("Not accelerating the VAE: %s.", reason)
    return Handle(None, None, reason)


class PipelineHook(InstanceMethod):
    """Warns once `pipe.vae` is replaced. Each pipeline call starts its progress bar."""

    method = "progress_bar"

    def __init__(self, pipeline: Any) -> None:
        self.owner, self._warnings = pipeline, WarningLog()

    @classmethod
    def attach(cls, pipeline: Any) -> "PipelineHook":
        hook = cls(pipeline)
        if hasattr(type(pipeline), cls.method) and (
            hook.can_install or isinstance(vars(pipeline)[cls.method], cls)
        ):
            hook.install()
        return hook

    def warn_of_replacement(self) -> None:
        self._warnings.warn_once("", f"Not accelerating the VAE: {_VAE_REPLACED_REASON}.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vae = self.owner.vae
        if isinstance(vae, nn.Module) and find_patch(unwrap_compiled(vae)) is None:
            self.warn_of_replacement()
        return self.get_replaced_method()(*args, **kwargs)


class Handle:
    def __init__(
        self,
        patch: MethodPatch | None,
        pipeline_hook: PipelineHook | None,
        rejection_reason: str = "",
    ) -> None:
        self._patch, self._pipeline_hook = patch, pipeline_hook
        self._rejection_reason = rejection_reason

    @property
    def report(self) -> Report:
        """Of the last decode."""
        patch, hook = self._patch, self._pipeline_hook
        if patch is None:
            return original_report(self._rejection_reason)
        if hook is not None and unwrap_compiled(hook.owner.vae) is not patch.vae:
            hook.warn_of_replacement()
            return original_report(_VAE_REPLACED_REASON)
        return patch.report

    def profile(self) -> list[Timing]:
        """Time each kernel of the last decode. Needs the `triton` back end on a GPU."""
        if self._patch is None or self._patch.last_function is None:
            raise BackendError("a profile needs a build of the triton back end on a GPU")
        return self._patch.last_function.profile()

    def remove(self) -> None:
        """Restore the VAE and the pipeline, and free the builds."""
        if self._patch is not None:
            self._patch.remove()
        if self._pipeline_hook is not None:
            self._pipeline_hook.remove()
            self._pipeline_hook = None
