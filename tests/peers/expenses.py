"""A FastAPI application without MCP support."""

from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, HTTPException, Request
from pydantic import BaseModel, Field
from serving import serve

BUDGET = 10_000

app = FastAPI(title="Expenses")
api = APIRouter(prefix="/api/v1/expense")
expenses: dict[str, dict] = {}
recorded_requests: list[dict] = []


class Claim(BaseModel):
    employeeId: str
    amount: float = Field(gt=0)
    receiptUrl: str
    notes: str | None = None


@api.post("/submit")
async def submit(claim: Claim):
    if claim.amount > BUDGET:
        raise HTTPException(402, "The amount is over the budget")
    if not is_http_url(claim.receiptUrl):
        raise HTTPException(400, "The receipt URL must be an http or https address")
    expense_id = f"EXP-{len(expenses) + 1}"
    expenses[expense_id] = {"id": expense_id, "status": "PENDING", **claim.model_dump()}
    return expenses[expense_id]


@api.get("/{expense_id}")
async def read(expense_id: str):
    return get_expense(expense_id)


@api.post("/{expense_id}/approve")
async def approve(expense_id: str):
    expense = get_expense(expense_id)
    expense["status"] = "APPROVED"
    return expense


@app.get("/seen")
async def list_requests():
    return recorded_requests


@app.middleware("http")
async def record_request(request: Request, call_next):
    if request.url.path != "/seen":
        recorded_requests.append(
            {
                "method": request.method,
                # The path is not decoded, so that a test can check how a value was escaped.
                "path": request.scope["raw_path"].decode(),
                "query": request.scope["query_string"].decode(),
                "headers": dict(request.headers),
                "body": (await request.body()).decode(errors="replace"),
            }
        )
    return await call_next(request)


def get_expense(expense_id):
    if expense_id not in expenses:
        raise HTTPException(404, "No such expense")
    return expenses[expense_id]


def is_http_url(text):
    try:
        url = urlsplit(text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.hostname)


app.include_router(api)

if __name__ == "__main__":
    serve(app)
