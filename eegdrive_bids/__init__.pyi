from . import figures as figures
from .core.errors import EegdriveError as EegdriveError
from .evaluation.results import Results as Results
from .models.spec import ModelSpec as ModelSpec
from .preprocessing.settings import FeatureSettings as FeatureSettings
from .readers.easy import read_raw_easy as read_raw_easy
from .report.page import write_report as write_report
from .simulate.study import simulate_study as simulate_study
from .workflows.benchmarking import benchmark as benchmark
from .workflows.checking import check_model as check_model
from .workflows.converting import convert_study as convert_study
from .workflows.converting import init_study as init_study
from .workflows.converting import validate_dataset as validate_dataset
from .workflows.datasets import fetch_dataset as fetch_dataset
from .workflows.datasets import pack_dataset as pack_dataset
from .workflows.demo import run_demo as run_demo
from .workflows.listing import clear_cache as clear_cache
from .workflows.listing import describe_cache as describe_cache
from .workflows.listing import list_available as list_available
from .workflows.loading import describe_dataset as describe_dataset
from .workflows.loading import load_features as load_features
from .workflows.loading import load_windows as load_windows
from .workflows.loading import write_features as write_features
from .workflows.predicting import predict as predict
from .workflows.pretraining import pretrain as pretrain
from .workflows.training import train as train

__version__: str
