# The manual as a site. `mkdocs serve` shows it, and `mkdocs build --strict` writes it to site/.
site_name: Lockstep
site_description: A synchronous PPO and GRPO trainer for language models

# The site loads nothing from other hosts. Web fonts, Mermaid diagrams, `repo_url` and the `offline` plugin all would.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, navigation.tabs, search.highlight]

plugins:
  - search:
      separator: '[\s\-.,:/=()\[\]{}]+'  # So that a part of a key or of a metric's name is found.

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/first-run.md
      - tutorial/own-task.md
      - tutorial/gpu-node.md
  - How-to guides:
      - how-to/index.md
      - Starting:
          - how-to/install.md
          - how-to/recipes.md
          - how-to/verl-script.md
          - how-to/python.md
          - how-to/sweep.md
      - Data and rewards:
          - how-to/data.md
          - how-to/images.md
          - how-to/reward.md
          - how-to/reward-model.md
      - Agents:
          - how-to/tool.md
          - how-to/environment.md
          - how-to/agent.md
          - how-to/framework.md
      - Learning:
          - how-to/sft.md
          - how-to/distillation.md
          - how-to/lora.md
          - how-to/own-loss.md
          - how-to/curriculum.md
      - Results:
          - how-to/report.md
          - how-to/evaluate.md
          - how-to/resume.md
          - how-to/export.md
      - Speed and size:
          - how-to/server.md
          - how-to/memory.md
          - how-to/stragglers.md
          - how-to/drafts.md
      - Machines:
          - how-to/doctor.md
          - how-to/cluster.md
          - how-to/docker.md
          - how-to/slurm.md
          - how-to/kubernetes.md
  - Reference:
      - reference/index.md
      - Words and settings:
          - reference/glossary.md
          - reference/configuration.md
          - reference/keys.md
          - reference/python-api.md
      - What goes in:
          - reference/data.md
          - reference/dialogues.md
          - reference/images.md
          - reference/models.md
          - reference/experts.md
      - Scoring:
          - reference/rewards.md
          - reference/reward-models.md
          - reference/verifiers.md
          - reference/sandbox.md
      - Sessions:
          - reference/agents.md
          - reference/tools.md
          - reference/environments.md
          - reference/gateway.md
      - Learning:
          - reference/algorithm.md
          - reference/distillation.md
      - What comes out:
          - reference/metrics.md
          - reference/files.md
          - reference/checkpoints.md
          - reference/report.md
          - reference/evaluation.md
      - Running:
          - reference/engines.md
          - reference/layouts.md
          - reference/faults.md
          - reference/security.md
      - verl:
          - reference/verl.md
          - reference/verl-keys.md
          - reference/verl-files.md
  - Design:
      - design/architecture.md
      - design/update.md
      - design/prefix-tree.md
      - design/seams.md
      - design/gpu-checks.md
      - design/tests.md
  - performance.md
  - what-has-run.md
