# A Ray cluster on machines that you have, for Ray's launcher. Fill in the addresses, the user and the key, and run
# `ray up deploy/ray/cluster.yaml` from the repository's root. Each machine needs Python 3.11 and an NVIDIA driver.
cluster_name: warmroute

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/warmroute: .
  # Whoever can call Ray can run code on every node, so it admits only callers with this token.
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.git, .venv, .tools, .env]

setup_commands:
  - python3.11 -m venv ~/warmroute-env
  - ~/warmroute-env/bin/pip install --quiet --constraint ~/warmroute/constraints.txt ~/warmroute
  # The launcher runs each command in an interactive shell, which reads this.
  - >-
    grep -q warmroute-env ~/.bashrc ||
    echo 'export PATH=~/warmroute-env/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
