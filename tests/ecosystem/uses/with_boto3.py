import os

import boto3
from botocore.config import Config

s3 = boto3.client(
    "s3",
    endpoint_url=os.environ["MOCK_URL"],
    region_name="us-east-1",
    aws_access_key_id="mock",
    aws_secret_access_key="mock",
    config=Config(s3={"addressing_style": "path"}),
)


def use():
    s3.put_object(Bucket="shop", Key="prices", Body=b"1,2,3")
    return {"body": s3.get_object(Bucket="shop", Key="prices")["Body"].read().decode()}
