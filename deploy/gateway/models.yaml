# sudo snapctl serve --config models.yaml
idle: 10m
when-ready: localhost:8000/health
models:
  chat:
    listen: 8001
    command: vllm serve Qwen/Qwen2.5-7B-Instruct --served-model-name chat --host 127.0.0.1
  code:
    listen: 8002
    command: vllm serve Qwen/Qwen2.5-Coder-7B-Instruct --served-model-name code --host 127.0.0.1
