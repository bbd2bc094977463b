# Publishes the release that a tag such as v0.2.0 names. Both PyPI projects must trust this
# workflow and its environment, `release`.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 150  # The server is compiled twice, outside and inside the image.
    outputs:
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - id: names
        name: Name the registry, in lower case
        run: echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_OUTPUT"
      - run: make release IMAGE="$REGISTRY/gemmd"
        env:
          REGISTRY: ${{ steps.names.outputs.registry }}
      - name: Check that the client and the server have the tag's version
        run: ls dist/gemmd_{client,server}-"${GITHUB_REF_NAME#v}"-*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist
          compression-level: 0

  # The only job that may write. It runs none of the repository's code.
  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    environment: release
    permissions:
      contents: write
      id-token: write
      packages: write
    env:
      REGISTRY: ${{ needs.build.outputs.registry }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: release
          path: dist
      - uses: azure/setup-helm@v4
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push the image and the chart
        run: |
          docker load --input dist/gemmd-image.tar
          docker push "$REGISTRY/gemmd:${GITHUB_REF_NAME#v}"
          helm push "dist/gemmd-${GITHUB_REF_NAME#v}.tgz" "oci://$REGISTRY/charts"
      - run: mkdir wheels && cp dist/*.whl wheels
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: wheels
          skip-existing: true  # So that the job can be run again if its last step fails.
      - name: Make the GitHub release
        env:
          GH_TOKEN: ${{ github.token }}
          NOTES: ${{ github.server_url }}/${{ github.repository }}/blob/${{ github.ref_name }}/docs/release-notes.md
        run: >-
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag
          --notes "See the [release notes]($NOTES)." dist/*.whl dist/*.tgz dist/gemmd.tar.gz
