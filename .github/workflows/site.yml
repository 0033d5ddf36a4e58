# Publishes the site to GitHub Pages, whose source must be set to "GitHub Actions".
name: Site

on:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: site

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: ci
    runs-on: ubuntu-24.04
    environment: github-pages
    permissions:
      id-token: write
      pages: write
    steps:
      - uses: actions/deploy-pages@v5
