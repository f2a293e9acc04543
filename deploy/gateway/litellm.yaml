# LITELLM_LOCAL_MODEL_COST_MAP=True litellm --config litellm.yaml --host 127.0.0.1 --port 4000 --telemetry False
# It also needs LITELLM_MASTER_KEY, which clients send as their API key.
model_list:
  - model_name: chat
    litellm_params: {model: hosted_vllm/chat, api_base: "http://127.0.0.1:8001/v1"}
  - model_name: code
    litellm_params: {model: hosted_vllm/code, api_base: "http://127.0.0.1:8002/v1"}
general_settings: # these two would wake every model
  background_health_checks: false
  disable_model_info_refresh: true
