project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true

website:
  title: fastai_tbx
  navbar:
    search: true
  sidebar:
    style: floating

metadata-files: [sidebar.yml]
