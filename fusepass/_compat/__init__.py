"""Every private or version-dependent name of torch and Triton, so that an upgrade breaks one file."""
