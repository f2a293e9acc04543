# llama-swap --config llama-swap.yaml --listen 127.0.0.1:4000
# The models are its peers, so it starts and stops nothing.
peers:
  chat:
    proxy: http://127.0.0.1:8001
    models: [chat]
  code:
    proxy: http://127.0.0.1:8002
    models: [code]
