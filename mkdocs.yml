site_name: bayesrobust
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/calibration.md
      - how-to/ic50-ratios.md
      - how-to/wage-gap.md
      - how-to/two-groups.md
      - how-to/meta-analysis.md
      - how-to/subjects-and-items.md
      - how-to/two-instruments.md
      - how-to/screening.md
      - how-to/trial-costs.md
      - how-to/rating-scale.md
      - how-to/survival-time.md
      - how-to/growth-chart.md
      - how-to/panel.md
      - how-to/missing-values.md
      - verdict.md
  - Notebooks:
      - notebooks/01_quickstart.md
      - notebooks/02_nuisance_parameters.md
      - notebooks/03_leverage_and_breakdown.md
      - notebooks/04_winter_storm_uri.md
      - notebooks/05_extending_in_pymc.md
      - notebooks/06_scientific_models.md
      - notebooks/07_bayesian_workflow.md
      - notebooks/08_gaussian_process.md
  - The model:
      - models.md
      - groups.md
      - families.md
      - curves.md
      - measurements.md
      - errors-in-x.md
      - samplers.md
      - benchmarks.md
  - Reference:
      - input.md
      - predictions.md
      - questions.md
      - reporting.md
      - estimators.md
      - comparing-models.md
      - many-fits.md
      - saving.md
      - command-line.md
      - coming-from.md
      - pymc.md
      - extending.md
      - api.md
extra_css:
  - site.css
hooks:
  - examples/site_hooks.py
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warn_unknown_params: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            heading_level: 3
            members_order: source
