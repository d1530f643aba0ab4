name: torchrun_script
command: [python, torchrun_script.py, runs/torchrun_script/saved, 500]
resume_command: same  # the script finds its own last checkpoint
resources: {devices: 2}
