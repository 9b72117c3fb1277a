# A tag such as v0.1.0 builds and publishes both images, and then the chart.
#
# The repository's variable REGISTRY says where, as HOST/PATH in lower case. Its secrets REGISTRY_USERNAME and
# REGISTRY_PASSWORD log in there; without them, the workflow's own token does.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

env:
  REGISTRY: ${{ vars.REGISTRY }}

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check the registry, the version and the chart
        run: |
          test -n "$REGISTRY" || { echo "::error::Set the repository's variable REGISTRY to HOST/PATH."; exit 1; }
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          test "v$version" = "$GITHUB_REF_NAME" || { echo "::error::The tag must be v$version, as in pyproject.toml."; exit 1; }
          helm lint --strict deploy/helm/warmroute --kube-version 1.29.0

  images:
    needs: check
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        target: [router, worker]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA libraries
        if: matrix.target == 'worker'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the image, and see that it starts
        run: |
          docker build --file deploy/Dockerfile --target "$TARGET" --tag built \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .
          docker run --rm built --version
      - name: Publish it
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          image="$REGISTRY/warmroute-$TARGET:${GITHUB_REF_NAME#v}"
          docker tag built "$image"
          docker push "$image"

  chart:
    needs: images
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Package the chart, with the published images as its defaults
        run: |
          sed -i -E "s#: (warmroute-(router|worker):)#: $REGISTRY/\1#" deploy/helm/warmroute/values.yaml
          helm package deploy/helm/warmroute --version "${GITHUB_REF_NAME#v}" --destination dist
      - name: Publish it
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<< "$PASSWORD"
          helm push dist/warmroute-*.tgz "oci://$REGISTRY/charts"
