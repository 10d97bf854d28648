import logging

import sentry_sdk

events = []
# With no DSN, and with every event dropped, nothing leaves the process.
sentry_sdk.init(dsn="", before_send=lambda event, _: events.append(event))
sentry_sdk.set_tag("region", "north")


def use():
    logging.getLogger("shop").warning("low stock")
    sentry_sdk.capture_message("sold out")
    (event,) = events
    return {
        "tags": event["tags"],
        "crumbs": [each["message"] for each in event["breadcrumbs"]["values"]],
        "fresh": [event["event_id"], event["contexts"]["trace"]["trace_id"]],
    }
