// Streams a matrix of 6 MiB up to a Tenside server, searches it with a stored program, streams every
// score down, and reads an error's reason. Run it from the folder above:
//
//	buf generate && go run ./stream [HOST:PORT | unix:///PATH]
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"os"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "search/tenside/v1"
)

const (
	rows, width, queries = 4096, 384, 300
	chunkBytes           = 1 << 20
)

func main() {
	address := "127.0.0.1:50051"
	if len(os.Args) > 1 {
		address = os.Args[1]
	}
	if err := run(context.Background(), address); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, address string) error {
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer connection.Close()
	client := pb.NewTensorServiceClient(connection)

	opened, err := client.CreateSession(ctx, &pb.CreateSessionRequest{})
	if err != nil {
		return err
	}
	ctx = metadata.AppendToOutgoingContext(ctx, "tenside-session", opened.Session.Id)
	defer client.CloseSession(ctx, &pb.CloseSessionRequest{})

	table, err := binary.Append(nil, binary.LittleEndian, sample(rows*width))
	if err != nil {
		return err
	}
	docs, err := upload(ctx, client, "docs", []int64{rows, width}, table)
	if err != nil {
		return err
	}
	fmt.Printf("uploaded %d bytes\n", docs.SizeBytes)

	if _, err := client.RegisterProgram(ctx, program()); err != nil {
		return err
	}
	// The queries are the table's first rows.
	found, err := client.Run(ctx, search([]int64{queries, width}, table[:4*queries*width]))
	if err != nil {
		return err
	}
	best := found.Outputs["rows"].IntValues
	fmt.Printf("nearest to row 0: %d %d %d\n", best[0], best[1], best[2])

	scores, err := download(ctx, client, "scores")
	if err != nil {
		return err
	}
	fmt.Printf("downloaded %d scores, the last %.0f\n", len(scores), scores[len(scores)-1])

	var trailer metadata.MD
	_, err = client.Run(ctx, search([]int64{1, 2}, table[:8]), grpc.Trailer(&trailer))
	reason := trailer.Get("tenside-reason")
	if len(reason) == 0 {
		return fmt.Errorf("a narrow query got no reason: %v", err)
	}
	fmt.Printf("a narrow query: %s: %s\n", reason[0], status.Convert(err).Message())
	return nil
}

// program scores each query against the table, and picks the best three rows.
func program() *pb.RegisterProgramRequest {
	product := &pb.Matmul{A: "q", B: "docs", TransposeB: true}
	return &pb.RegisterProgramRequest{
		Name:       "search",
		Parameters: []string{"q"},
		Steps: []*pb.Step{
			{Outputs: []string{"all"}, Op: &pb.Step_Matmul{Matmul: product}},
			{Outputs: []string{"best", "rows"}, Op: &pb.Step_TopK{TopK: &pb.TopK{Input: "all", K: 3}}},
		},
		Results: []string{"all", "rows"},
	}
}

// search fetches the best rows, and leaves every score on the server under the name "scores".
func search(shape []int64, data []byte) *pb.RunRequest {
	return &pb.RunRequest{
		Program:  "search",
		Inputs:   map[string]*pb.TensorData{"q": {Dtype: pb.Dtype_DTYPE_F32, Shape: shape, Data: data}},
		Fetch:    []string{"rows"},
		Keep:     map[string]string{"all": "scores"},
		AsValues: true,
	}
}

func upload(ctx context.Context, client pb.TensorServiceClient, name string, shape []int64, data []byte) (*pb.TensorHandle, error) {
	stream, err := client.Upload(ctx)
	if err != nil {
		return nil, err
	}
	header := &pb.UploadHeader{Name: name, Dtype: pb.Dtype_DTYPE_F32, Shape: shape}
	err = stream.Send(&pb.UploadRequest{Part: &pb.UploadRequest_Header{Header: header}})
	for chunk := range slices.Chunk(data, chunkBytes) {
		if err != nil {
			break // CloseAndRecv says why.
		}
		err = stream.Send(&pb.UploadRequest{Part: &pb.UploadRequest_Chunk{Chunk: chunk}})
	}
	answer, err := stream.CloseAndRecv()
	return answer.GetTensor(), err
}

func download(ctx context.Context, client pb.TensorServiceClient, name string) ([]float32, error) {
	stream, err := client.Download(ctx, &pb.DownloadRequest{Name: name})
	if err != nil {
		return nil, err
	}
	var data []byte
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			break
		}
		if err != nil {
			return nil, err
		}
		data = append(data, message.Chunk...)
	}
	values := make([]float32, len(data)/4)
	_, err = binary.Decode(data, binary.LittleEndian, values)
	return values, err
}

// sample stands in for embeddings, with numbers from -8 to 7.
func sample(count int) []float32 {
	values, state := make([]float32, count), int32(1)
	for at := range values {
		state = state*1664525 + 1013904223
		values[at] = float32(state >> 28)
	}
	return values
}
