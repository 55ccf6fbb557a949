project:
  type: website
  render: ["*.ipynb", "docs/*.md"]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    tbl-colwidths: false
    code-overflow: wrap
    html-math-method: mathml
    grid:
      body-width: 1000px

website:
  title: paper_repro
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - text: A ten-minute tour
        href: index.ipynb
      - section: Theory
        contents: theory/*.ipynb
      - section: Training
        contents: training/*.ipynb
      - section: Results
        contents: figures/*.ipynb
      - section: Files and commands
        contents: interface/*.ipynb
      - section: Reference
        contents:
          - reference.ipynb
          - docs/paper-map.md
          - docs/claims.md
          - docs/choices.md
          - docs/running.md
          - docs/settings.md
          - docs/files.md
          - docs/performance.md
          - docs/contributing.md
