"""A bank server on the official Python SDK with its default settings. All its data is synthetic."""

import asyncio
import os

from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel
from serving import serve

CARD = "4111111111111111"

server = MCPServer("bank", log_level="WARNING")
calls: list[str] = []


class Quote(BaseModel):
    symbol: str
    price: float


class Balance(BaseModel):
    account_id: str
    balance: float


class Customer(BaseModel):
    customer_id: str
    id_number: str
    mobile: str
    card: str


@server.tool()
async def get_stock_price(symbol: str) -> Quote:
    """The last price of a stock."""
    calls.append("get_stock_price")
    return Quote(symbol=symbol, price=187.5)


@server.tool()
async def get_bank_balance(account_id: str) -> Balance:
    """The balance of an account."""
    calls.append("get_bank_balance")
    return Balance(account_id=account_id, balance=1250.75)


@server.tool()
async def get_customer(customer_id: str) -> Customer:
    """A customer's record."""
    calls.append("get_customer")
    return Customer(customer_id=customer_id, id_number="11010519491231002X", mobile="13800138000", card=CARD)


@server.tool(structured_output=False)
async def export_cards() -> str:
    """Every card on file, as text."""
    calls.append("export_cards")
    return f"Card on file: {CARD}"


@server.tool()
async def slow(seconds: float) -> str:
    """Returns after `seconds`."""
    calls.append("slow")
    await asyncio.sleep(seconds)
    return "done"


@server.tool()
async def wire_money(amount: float) -> str:
    """Sends money. Transfers are numbered sequentially, so that a test can detect a duplicate."""
    calls.append("wire_money")
    return f"transfer {calls.count('wire_money')}: sent {amount:g}"


@server.tool()
async def count_up(context: Context) -> str:
    """Counts to three, reporting progress."""
    calls.append("count_up")
    for step in (1, 2, 3):
        await context.report_progress(step, 3, f"step {step}")
        await asyncio.sleep(0.05)
    return "counted to 3"


@server.tool()
async def calls_seen() -> list[str]:
    """The other tools that have run, in order."""
    return calls


def configure_span_export():
    # These imports are local, because they slow down the start of tests that do not use tracing.
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": "bank"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=50))
    trace.set_tracer_provider(provider)


if __name__ == "__main__":
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        configure_span_export()
    serve(server.streamable_http_app())
