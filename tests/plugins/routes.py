from typing import get_args


def list_routes():
    """Return the method and path of every route, from the schema, so that new ones are covered."""
    from offab_pages.actions import Action
    from offab_pages.app import create_app
    from offab_pages.host import Host

    app = create_app(Host(lambda: None, None, None, None))
    routes = {
        (method.upper(), path.format(project="shop", action=action))
        for path, methods in app.openapi()["paths"].items()
        for method in methods
        for action in get_args(Action)
    }
    assert len(routes) >= 19
    return sorted(routes)
