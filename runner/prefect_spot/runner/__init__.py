"""The side that faces Prefect: its engine stays in the flow process, and only a task's body travels."""
