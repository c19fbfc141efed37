"""For the tests: the desk's routes, as a tenant's site, its staff and the admin call them."""

from dataclasses import dataclass

from examples.support_desk.samples import TENANTS


@dataclass
class Caller:
    client: object

    def call(self, token, method, path, **options):
        return self.client.request(method, path, headers={"authorization": f"Bearer {token}"}, **options)

    def ask(self, tenant, text, customer="c1", thread="main"):
        whose = {"customer": customer, "thread": thread}
        return self.call(f"{tenant}-site", "POST", "/chat", params=whose, json={"text": text})

    def history(self, tenant, customer="c1", thread="main"):
        return self.call(f"{tenant}-site", "GET", "/chat", params={"customer": customer, "thread": thread}).json()

    def receipts(self, tenant, customer="c1"):
        return self.call(f"{tenant}-site", "GET", "/receipts", params={"customer": customer}).json()

    def waiting(self, tenant):
        return self.call(f"{tenant}-staff", "GET", "/approvals").json()

    def decide(self, tenant, waiting, approved=True):
        return self.call(f"{tenant}-staff", "POST", f"/approvals/{waiting['turn']}", params={"approved": approved})

    def bill(self, tenant):
        return self.call(f"{tenant}-staff", "GET", "/bill").json()

    def save(self, tenant, data):
        return self.call("admin", "PUT", f"/admin/tenants/{tenant}", json=data)

    def edit(self, tenant, **changes):
        """Saves a sample tenant with these changes."""
        return self.save(tenant, {**TENANTS[tenant], **changes})
