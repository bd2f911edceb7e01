# Temporal's dynamic configuration. The server reads changes without a restart.

# The worker that runs a workflow gets its next activity in the same answer, which saves a round trip a step.
system.enableActivityEagerExecution:
  - value: true
frontend.enableServerVersionCheck:
  - value: false
# By default the server looks for a workflow's new tasks only 20 times a second, which triples the time of a turn.
history.transferProcessorMaxPollRPS:
  - value: 2000
# Tasks take turns on a busy queue, so that one with many sub-agents does not hold up the others.
matching.enableFairness:
  - value: true
