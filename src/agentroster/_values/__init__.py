"""Plain values: ids, descriptors, schemas, access lists, tenants and `RunConfig`."""
