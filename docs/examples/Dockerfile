# The reaper as a sidecar. Build it from the top of the checkout; docs/hosts.md has the flags to run it with.
# No image has been built from this file.
FROM python:3.13-slim
COPY . /src
RUN pip install --no-cache-dir /src
ENTRYPOINT ["reaper", "--log-format", "json"]
CMD ["--watch", "/locks"]
