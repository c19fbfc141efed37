"""A support desk for two tenants. Its container is `containers.support_desk.SupportDesk`."""
