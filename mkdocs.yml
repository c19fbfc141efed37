site_name: agentroster
site_dir: build/site
strict: true
exclude_docs: "*.py"
hooks: [docs/generate.py]
watch: [README.md, src]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            inherited_members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            # Private names, and those that only dependency-injector, pydantic or the registry itself calls.
            filters:
              - "!^_"
              - "!^(definition|held|inherit|is_shared|model_config|open_overrides|provide|related|stands_for)$"
              - "!^(check_backlog|closing|release|standings|take_hold)$"
              - "!^(anchor|edition|find|follower|hears|instance_type|label|link|take|words|(un)?register_overrides)$"

# docs/generate.py adds index.md, which is the README, and the pages under API.
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/existing-app.md
      - guides/new-tenant.md
      - guides/tenants-in-sql.md
      - guides/user-token.md
      - guides/transactions.md
      - guides/streaming-chat.md
      - guides/sync-apps.md
      - guides/background-jobs.md
      - guides/langgraph.md
      - guides/mcp.md
      - guides/agent-folders.md
      - guides/own-adapter.md
      - guides/budgets.md
      - guides/approvals.md
      - guides/canary.md
      - guides/several-workers.md
  - Reference:
      - reference/components.md
      - reference/scopes.md
      - reference/calls.md
      - reference/models.md
      - reference/requests.md
      - reference/frameworks.md
      - reference/events.md
      - reference/operating.md
      - reference/formats.md
  - API:
      - api.md
  - architecture.md
  - performance.md
  - changelog.md
