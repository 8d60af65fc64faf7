// Asks a question of shared/ask, the search that docs/getting-started.md builds.
//
//	buf generate && go run . [HOST:PORT | unix:///PATH]
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "search/tenside/v1"
)

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	answer, err := pb.NewTensorServiceClient(connection).Run(context.Background(), &pb.RunRequest{
		Program: "shared/ask",
		Inputs: map[string]*pb.TensorData{
			"question": {StringValues: []string{"I forgot my password"}},
			"team":     {Dtype: pb.Dtype_DTYPE_I64, IntValues: []int64{2}},
		},
		AsValues: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	scores := answer.Outputs["scores"].Values
	for at, text := range answer.Outputs["texts"].StringValues {
		fmt.Printf("%.1f %s\n", scores[at], text)
	}
}
