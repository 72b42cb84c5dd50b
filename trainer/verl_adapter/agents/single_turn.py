"""verl's single-turn loop, for users to subclass."""

import uuid
from typing import Any

from trainer.verl_adapter.agents.base import AgentLoopBase
from trainer.verl_adapter.agents.output import AgentLoopMetrics, AgentLoopOutput
from trainer.verl_adapter.tracing import simple_timer


class SingleTurnAgentLoop(AgentLoopBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prompt_length = self.rollout_config.prompt_length
        self.response_length = self.rollout_config.response_length

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        messages = list(kwargs["raw_prompt"])
        media = await self.process_multi_modal_info(messages)
        prompt_ids = await self.ct_build_initial_tokens(messages)
        metrics: dict[str, float] = {}
        with simple_timer("generate_sequences", metrics):
            reply = await self.server_manager.generate(
                uuid.uuid4().hex, prompt_ids=prompt_ids, sampling_params=sampling_params, image_data=media.get("images")
            )
        response_ids = reply.token_ids[: self.response_length]
        return AgentLoopOutput(
            prompt_ids=prompt_ids,
            response_ids=response_ids,
            response_mask=[1] * len(response_ids),
            response_logprobs=reply.log_probs and reply.log_probs[: len(response_ids)],
            multi_modal_data=media,
            num_turns=2,
            metrics=AgentLoopMetrics.model_validate(metrics),
            extra_fields={"turn_scores": [], "tool_rewards": []},
        )
