FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
RUN python -m venv /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
# torch is most of the image, so it gets a layer that a change to the source leaves alone.
# Its default build brings gigabytes of CUDA libraries, so uv fetches the CPU build.
COPY constraints.txt .
RUN pip install uv \
    && uv pip install --python /opt/headrace --no-cache --compile-bytecode \
       --constraints constraints.txt --torch-backend cpu torch \
    && pip uninstall --yes uv
COPY . .
RUN pip install --constraint constraints.txt . \
    && python -c "import torch; assert torch.version.cuda is None, 'torch is a CUDA build'"

FROM python:3.12-slim
RUN useradd --create-home headrace \
    && install --directory --owner headrace /models /data
COPY --from=build /opt/headrace /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH HF_HOME=/models HEADRACE_DATA_DIR=/data
USER headrace
EXPOSE 8000
ENTRYPOINT ["headrace"]
CMD ["serve", "--host", "0.0.0.0"]
