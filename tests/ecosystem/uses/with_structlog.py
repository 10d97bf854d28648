import structlog

structlog.configure(
    [structlog.contextvars.merge_contextvars, structlog.processors.KeyValueRenderer(True)],
    logger_factory=structlog.ReturnLoggerFactory(),
)
structlog.contextvars.bind_contextvars(service="shop")


def use():
    return {"line": structlog.get_logger().info("sold", count=3)}
