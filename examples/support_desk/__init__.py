"""A support desk for many tenants. Start reading at its container, `containers.support_desk.SupportDesk`.

`python -m examples.support_desk --serve` runs it on a temporary SQLite file. `DESK_DATABASE=sqlite:///desk.db` keeps
the data. The same code runs as several workers:

    export DESK_DATABASE=postgresql+psycopg://localhost/desk DESK_REDIS=redis://localhost DESK_ADMIN_TOKEN=...
    uvicorn --factory examples.support_desk.web:create_app --workers 2
"""
