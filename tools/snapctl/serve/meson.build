serve_sources = files(
  'address.c',
  'exposition.c',
  'instance.c',
  'loop.c',
  'proxy.c',
  'relay.c',
  'responder.c',
  'service.c',
  'service_report.c',
  'survey.c',
  'systemd.c',
  'talk.c',
)
