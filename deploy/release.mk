# What a release ships. Included by the Makefile.

VERSION := $(shell awk '/^project.gemmd VERSION/ { print $$3 }' CMakeLists.txt)
# The image's name without a tag. The packed chart has it as its default.
IMAGE ?= gemmd
DOCKER ?= docker

.PHONY: release server-wheel image chart test-wheels

# It has a build folder of its own, because it compiles the kernels for more GPUs.
release: ## Build all that a release ships into dist/; needs Docker
	$(MAKE) wheel server-wheel dist chart image BUILD=$(BUILD)/release \
	  CMAKE_ARGS='-C deploy/release.cmake $(CMAKE_ARGS)'

$(BUILD)/build.ninja: $(filter deploy/release.cmake,$(CMAKE_ARGS))

server-wheel: $(BUILD)/build.ninja $(PYTHON_ENV)/.ready ## dist/gemmd_server-*.whl: the server, for pip
	$(NINJA) gemmd gemmctl gemmd_blas
	scripts/package $(BUILD) $(ENV) wheel
	rm -f dist/gemmd_server-*.whl
	GEMMD_VERSION=$(VERSION) $(PYTHON) -m pip wheel --quiet --no-deps --no-build-isolation \
	  --wheel-dir dist $(abspath $(BUILD)/package/wheel)
	du -h dist/gemmd_server-*.whl

image: ## dist/gemmd-image.tar: the container image, for `docker load`
	$(DOCKER) build --tag $(IMAGE):$(VERSION) .
	mkdir -p dist
	$(DOCKER) save $(IMAGE):$(VERSION) >dist/gemmd-image.tar

chart: $(DEPLOY_ENV)/.ready ## dist/gemmd-VERSION.tgz: the Helm chart
	rm -rf $(BUILD)/package/chart
	mkdir -p $(BUILD)/package
	cp -r deploy/helm/gemmd $(BUILD)/package/chart
	sed -i 's|^  repository: gemmd$$|  repository: $(IMAGE)|' $(BUILD)/package/chart/values.yaml
	$(DEPLOY_TOOLS) helm package $(BUILD)/package/chart --destination dist \
	  --version $(VERSION) --app-version $(VERSION)

test-dist: test-wheels

test-wheels: wheel server-wheel ## Install the wheels in new environments, and multiply
	$(PYTHON) -m pytest tests/dist $(PYTEST_ARGS)
