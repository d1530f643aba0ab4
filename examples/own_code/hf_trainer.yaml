name: hf_trainer
command: [python, hf_trainer.py, 50]
resume_command: same  # the script finds its own last checkpoint
resources: {devices: 2}
