version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  # KServe and Triton chose these names.
  ignore_only:
    ENUM_VALUE_PREFIX: [proto/inference]
    ENUM_ZERO_VALUE_SUFFIX: [proto/inference]
    PACKAGE_VERSION_SUFFIX: [proto/inference]
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/inference]
    RPC_REQUEST_STANDARD_NAME: [proto/inference]
breaking:
  use:
    - FILE
