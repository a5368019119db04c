project:
  type: website
  output-dir: _site

website:
  title: imgtoolkit
  page-navigation: true
  search:
    type: overlay
  navbar:
    left:
      - {text: Tour, href: nbs/index.ipynb}
      - {text: Reference, href: docs/api.md}
      - {text: Source, href: source.md}

metadata-files: [sidebar.yml]

execute:
  enabled: false

format:
  html:
    # The pages are written for GitHub and Jupyter, and are read here in the same way.
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline-tex_math_dollars-citations-implicit_figures
    theme:
      light: [default, site.scss]
      dark: [default, site.scss, dark.scss]
    respect-user-color-scheme: true
    highlight-style: a11y
    code-overflow: wrap
    toc: true
    html-math-method: plain
    html-table-processing: none
    grid:
      margin-width: 190px
      body-width: 900px  # the width that diagrams and plots are drawn for
