"""The workflow by which a worker shows that it is alive and says what it serves."""

from datetime import timedelta

from temporalio import workflow

from outlast.core.workers import WORKER_INFO_WORKFLOW, WorkerInfo


@workflow.defn(name=WORKER_INFO_WORKFLOW)
class WorkerInfoWorkflow:
    @workflow.run
    async def run(self) -> WorkerInfo:
        info: WorkerInfo = await workflow.execute_local_activity(
            "describe_worker", result_type=WorkerInfo, start_to_close_timeout=timedelta(seconds=10)
        )
        return info
