# A failure here means that vLLM has moved: see docs/architecture.md on following a new release.
name: Newest vLLM

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for vLLM, which takes 10 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-vllm-newest
