remote_sources = files(
  'address.c',
  'needs.c',
  'rclone.c',
  'receive.c',
  'remote.c',
  'row_file.c',
  'rows.c',
  'send.c',
  'staging.c',
)
